"""Who runs where and when: a state machine with no I/O and no clock."""
