"""Streams as plans: sources and steps that are opened at a cursor, and give the same chunks from there every time."""
