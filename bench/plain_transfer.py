"""What bytes cost on a link between two hosts, without Purine: their time, and what they take from
a core that has other work. Run as a script, it is one end of such a transfer."""

import os
import socket
import sys
import threading
import time
from ctypes import c_bool, c_double
from multiprocessing import Process, RawValue
from statistics import fmean
from typing import NamedTuple

from hosts import started, two_hosts

TRANSFERS = 8
# The receiver sleeps until it has this many bytes, as the TCP transport does.
AWAITED_BYTES = 256 << 10
# A busy loop that sees the clock jump by this many seconds was interrupted.
INTERRUPTION = 2e-6


class Transfer(NamedTuple):
    seconds: float
    # With the interrupts of the link and of its limiter, which no process is charged for.
    core_seconds: float


def measure(size: int, bits_per_second: float | None) -> Transfer:
    """Sends this many bytes in each direction at once."""
    with two_hosts() as hosts:
        if bits_per_second is not None:
            hosts.keep_packets_below_the_burst()
        hosts.limit(bits_per_second)
        with started(hosts.ranks([sys.executable, __file__, str(size)])) as ends:
            outputs = [end.communicate()[0] for end in ends]
    return Transfer(*map(float, outputs[0].split()))


def connect() -> socket.socket:
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    if os.environ["RANK"] == "0":
        return socket.create_server(address).accept()[0]
    while True:
        try:
            return socket.create_connection(address)
        except ConnectionRefusedError:
            time.sleep(0.02)


def count_interruptions(is_over: c_bool, lost: c_double) -> None:
    before = time.perf_counter()
    while not is_over.value:
        now = time.perf_counter()
        if now - before > INTERRUPTION:
            lost.value += now - before
        before = now


def main(size: int) -> None:
    """Prints the means of several transfers that follow each other without a gap."""
    sent = os.urandom(size) * (TRANSFERS + 1)
    room = memoryview(bytearray(sent[:size]))
    is_over, lost = RawValue(c_bool), RawValue(c_double)
    link = connect()
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, AWAITED_BYTES)
    Process(target=count_interruptions, args=(is_over, lost), daemon=True).start()
    threading.Thread(target=link.sendall, args=(sent,)).start()
    times, losses = [], []
    for transfer in range(TRANSFERS + 1):
        # The last bytes are too few to wake the receiver, so that transfer does not count.
        if transfer == TRANSFERS:
            link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        start, lost_before = time.perf_counter(), lost.value
        if link.recv_into(room, size, socket.MSG_WAITALL) < size:
            sys.exit("cut off")
        times.append(time.perf_counter() - start)
        losses.append(lost.value - lost_before)
    is_over.value = True
    print(fmean(times[1:-1]), fmean(losses[1:-1]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
