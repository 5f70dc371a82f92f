"""Running somebody's training script for the check command: unedited, under watch, and with no harm to its files."""
