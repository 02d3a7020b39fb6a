"""From a request's body to its prompt's ids, with the history that lets a turn skip what is known."""
