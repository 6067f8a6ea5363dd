"""The only importer of ray: the three actors, the handles on them, and the embedded cluster."""
