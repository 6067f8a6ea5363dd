"""The driver's work: admission, preparation, attempts, recovery and finalization."""
