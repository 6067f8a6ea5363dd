"""The process on the head that runs the queues. `app` puts its parts together."""
