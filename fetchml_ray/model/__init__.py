"""What users write and what is stored: job spec, manifest, settings, errors."""
