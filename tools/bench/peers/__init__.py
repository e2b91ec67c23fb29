"""What Hailwire is compared with. These modules run in the peers' venvs, without Hailwire."""
