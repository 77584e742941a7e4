"""Ways to get steps without writing `stats.step()`: `stepstats run`, and callbacks for trainers."""
