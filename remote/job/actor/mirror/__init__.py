"""The copy of its client's folders that an actor has when the two share no disk."""
