"""Training environments: tasks, episodes, grading and replay."""
