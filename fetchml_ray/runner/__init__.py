"""What runs beside each task: its supervisor's work, the watchdog, the keeper and the init process."""
