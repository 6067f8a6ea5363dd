"""Job-independent building blocks: files, safe paths, processes, ports, units and text."""
