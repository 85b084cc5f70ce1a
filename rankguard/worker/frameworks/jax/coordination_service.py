"""The process of JAX's coordination service, as an agent starts it. Its arguments: ADDRESS SIZE [SIGNALS TO IGNORE].

For each byte on its standard input, a socket, it ends the last service, and answers with the port of a new one.
"""

import os
import signal
import sys


def serve(address: str, size: int) -> None:
    from rankguard.proto.addresses import endpoint_of
    from rankguard.worker.comm.peers import listen_on
    from rankguard.worker.frameworks.jax import private

    service = None
    while os.read(0, 1):
        with listen_on(address) as probe:
            port = probe.getsockname()[1]
        last = service
        service = private.start_service(endpoint_of(address, port), size)
        os.write(0, b"%d" % port)
        if last:
            last.shutdown()
    os._exit(0)


if __name__ == "__main__":
    own_address, world_size, *ignored = sys.argv[1:]
    for number in map(int, ignored):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process
    serve(own_address, int(world_size))
