"""The only importer of ray: thin actors, and the embedded cluster."""
