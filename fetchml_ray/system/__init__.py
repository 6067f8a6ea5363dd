"""Files, safe paths, processes, ports, units and text. Nothing here knows of jobs."""
