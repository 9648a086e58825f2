"""Works out the ids of a forward pass ahead of it, so that one call fetches all its rows."""
