"""Changes an installation's rows behind its server's back."""

import asyncio

from hailwire.store.engine import open_engine


async def sql(installation, statement):
    """Gives the number of rows that it changed."""

    def execute():
        engine = open_engine(installation.settings.database, installation.settings.data)
        try:
            with engine.begin() as connection:
                return connection.execute(statement).rowcount
        finally:
            engine.dispose()

    return await asyncio.to_thread(execute)
