"""The chunks, shards and steps of a stream of table rows."""
