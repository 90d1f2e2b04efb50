"""What we can learn about a user's code, and the random generators that it draws from."""
