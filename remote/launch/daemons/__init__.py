"""Masters, workers, monitors and launchers as background processes on this machine."""
