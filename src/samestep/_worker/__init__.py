"""What runs inside the user's training process. CONTRIBUTING.md follows a step and a recovery through it."""
