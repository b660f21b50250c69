"""Chat templates: choosing one, and finding the assistant's turns in what it renders."""
