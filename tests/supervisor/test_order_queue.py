import asyncio

from rankguard.launcher.controller.stream import orders_in
from rankguard.proto import control_pb2 as pb
from rankguard.supervisor.service.order_queue import OrderQueue


def messages_for(orders):
    async def take():
        queue = OrderQueue()
        for order in orders:
            queue.put(order)
        queue.close()
        return [message async for message in queue.messages()]

    messages = asyncio.run(take())
    assert [order for message in messages for order in orders_in(message)] == orders
    return messages


def test_orders_that_wait_go_together_but_a_refusal_goes_alone():
    messages = messages_for([pb.Order(), pb.Order(stop={}), pb.Order(refusal={"reason": "another version"})])
    assert [message.WhichOneof("body") for message in messages] == ["batch", "refusal"]


def test_a_batch_stays_far_below_the_limit_of_a_message():
    orders = [pb.Order(notice={"sentence": "x" * size}) for size in (400_000, 400_000, 400_000, 2_000_000, 1)]
    assert [len(orders_in(message)) for message in messages_for(orders)] == [2, 1, 1, 1]
