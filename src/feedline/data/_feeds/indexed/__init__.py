"""Map-style datasets: a sampler gives indices, and a plan of the dataset turns them into batches."""
