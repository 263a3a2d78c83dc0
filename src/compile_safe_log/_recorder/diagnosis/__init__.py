"""Say what went wrong in a job, from the rings of its ranks.

In version 1 of `diagnose --json`, the `kind` of a finding says that its ranks:

    missing        have no ring, though the world size says that they exist
    killed         crashed, or are gone with no exit and no exception
    failed         ended with an uncaught exception, or an exit status other than 0
    terminated     ended after SIGTERM, which is how a launcher stops the survivors
    exited         exited while others died
    frozen         are alive, and have written no beat
    no_exit        have written no beat on another host, where frozen and killed look alike
    behind         have started or completed fewer collectives, or passed a span fewer times
    ahead          wait alone in a collective, and the others have exited
    apart          do not communicate while others wait, or are in another collective or place
    stalled        make no progress, and nothing singles one out
    slow           keep the others waiting, in a job that gets on
    open_span      are in a span
    thread_failed  lost a thread to an exception
    child_failed   lost a child process, and then died
    unreadable     have only a ring that cannot be read

Each of `ranks` is a rank's latest process. It has `rank`, `host`, `pid`, `reset_epoch`,
`exception`, `exit_status`, `crash`, `sigterm_stack` and:

    state        running, unknown, exited, closed, failed, terminated or killed
    collectives  each group's count, by NAME@FIRST_RANK; empty while the rank is moving
    pending      each group's oldest unfinished operation: `group`, `number` and `kind`
    threads      each with a `name`, and `stack`, an index into `stacks`
    entries      each with `kind`, `sequence`, `time`, `reset_epoch`, `name`, `occurrence`, `text`
                 and `cut`. A `log` adds `levelno`, and a `span` adds `id`, `open` and `seconds`.
"""
