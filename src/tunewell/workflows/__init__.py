"""What each verb does, from its request to a run folder."""
