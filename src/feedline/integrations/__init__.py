"""One module for each training framework: `accelerate`, `lightning` and `transformers`. Each imports its framework."""
