"""Finding a master and talking to it and its workers, for clients and commands alike."""
