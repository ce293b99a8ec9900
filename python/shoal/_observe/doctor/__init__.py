"""Works out what holds a run up, and says so."""
