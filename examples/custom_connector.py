"""Pooling something that is not SQL: clients of a line-based TCP service, started here too."""

import asyncio

import asyncpool


class Client:
    """Sends a line and reads the answer."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer

    async def ask(self, line: str) -> str:
        self.writer.write(f"{line}\n".encode())
        return (await self.reader.readuntil()).decode().rstrip("\n")


class LineConnector(asyncpool.Connector[Client]):
    """Only `connect` and `close` are required."""

    def __init__(self, host: str, port: int) -> None:
        self.address = host, port

    async def connect(self) -> Client:
        return Client(*await asyncio.open_connection(*self.address))

    async def close(self, conn: Client) -> None:
        conn.writer.close()
        await conn.writer.wait_closed()

    def abort(self, conn: Client) -> None:
        conn.writer.transport.abort()

    async def ping(self, conn: Client) -> None:
        await conn.ask("ping")


async def shout_back(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    async for line in reader:
        writer.write(line.upper())
    writer.close()


async def main() -> None:
    async with await asyncio.start_server(shout_back, "127.0.0.1", 0) as server:
        connector = LineConnector(*server.sockets[0].getsockname())
        async with asyncpool.create_pool(connector, max_size=2) as pool:

            async def shout(word: str) -> str:
                async with pool.acquire() as client:
                    return await client.ask(word)

            print(*await asyncio.gather(*map(shout, ["five", "tasks", "share", "two", "sockets"])))


if __name__ == "__main__":
    asyncio.run(main())
