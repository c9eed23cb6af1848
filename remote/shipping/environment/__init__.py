"""What a new actor takes from its creator's process: variables, logging and libraries' settings."""
