"""Reading metrics from what an unmodified script prints and writes."""
