"""The keys of a job, as users write them."""
