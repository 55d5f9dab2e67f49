"""The four backends. None knows of model names or schedules, or in what order its launches run."""
