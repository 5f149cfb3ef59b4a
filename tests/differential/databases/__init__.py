"""For each kind of database, its vocabulary and the client that stands outside the pool.

    rebuild(schema)     start again with these statements
    migrate(sql)        run statements, and commit them
    contents()          every committed row
    is_stalled()        whether one of the vocabulary's endless statements is running
    set(name, value)    the SQL that applies a setting
    kill()              end the other connections, and wait until they are gone

Every query orders its rows, and none depends on the time or on which connection runs it.
"""
