"""What every other layer shares: batches, protocols, collation, random keys and buffers."""
