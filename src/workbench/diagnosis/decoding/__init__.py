"""explain and repair, for a model that decodes prompts."""
