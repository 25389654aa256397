import socket

import pytest

from moerl.supervisor.processes import free_ports


def test_a_free_port_stays_reserved_and_a_server_can_listen_there_again_and_again():
    (port,) = free_ports(1)
    for _ in range(2):
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        with socket.create_server(("127.0.0.1", port)):
            socket.create_connection(("127.0.0.1", port)).close()
