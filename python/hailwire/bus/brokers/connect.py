import asyncio
from urllib.parse import urlsplit

from hailwire.bus.brokers.broker import CONNECT_SECONDS, Broker, BrokerSite


async def connect_broker(site: BrokerSite, address: str) -> Broker:
    """`address` is this connection's own. Only the library that is needed gets imported."""
    try:
        async with asyncio.timeout(CONNECT_SECONDS):
            if urlsplit(site.url).scheme in ("nats", "tls"):
                from hailwire.bus.brokers.nats import connect_nats

                return await connect_nats(site, address)
            from hailwire.bus.brokers.rabbitmq import RabbitBroker

            return await RabbitBroker(site, address).connect()
    except OSError as failure:
        raise site.unreachable(failure) from None
