"""Tables from and to files, the Hub and other libraries."""
