"""A durable task: take a payment, wait for approval, send a receipt.

The file orders.log stands for the bank and the mail server.
"""

from pathlib import Path

from hailwire import Agent, Task

agent = Agent("orders", description="Takes payments and sends receipts.", capabilities=["sales"])


def record(line: str) -> None:
    with Path("orders.log").open("a", encoding="utf-8") as log:
        print(line, file=log)


def take_payment(order_id: str, euros: int) -> str:
    record(f"paid {order_id}: {euros} EUR")
    return f"payment-{order_id[-6:]}"


@agent.tool(needs_approval=True)
def send_receipt(item: str, payment: str) -> None:
    """Send the customer a receipt."""
    record(f"receipt for {payment}: {item}")


@agent.task
async def order(task: Task) -> str:
    """Take a payment, then send a receipt once a person approves."""
    payment = await task.step("pay", take_payment, task.id, euros=7)
    await task.call("orders.send_receipt", item=task.text, payment=payment)
    return f"Sold {task.text}."
