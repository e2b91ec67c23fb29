import logging


def start_logging(level: str) -> None:
    """Logs to standard error. Libraries keep to warnings unless the level is DEBUG."""
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(name)s: %(message)s",
        level=level if level != "INFO" else logging.WARNING,
    )
    logging.getLogger("hailwire").setLevel(level)
