"""What stands between a sender and its broker, to lose, delay or falsify what passes."""
