"""The steps of a plan that only pipes have. Those that they share with streams are in `feedline.streams`."""
