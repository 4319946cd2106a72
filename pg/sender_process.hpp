#pragma once

#include "pg/server.hpp"

#include <sys/types.h>

#include "common/buffer.hpp"

namespace outbox::pg {

// A running pg_outbox_sender and the socket to it. It is killed and reaped when this is destroyed or
// the process exits: where the postmaster is PID 1, an orphan that dies by a signal restarts the cluster.
class SenderProcess {
public:
    explicit SenderProcess(std::vector<std::string> arguments);
    SenderProcess(const SenderProcess&) = delete;
    SenderProcess& operator=(const SenderProcess&) = delete;
    ~SenderProcess();

    pid_t pid() const { return pid_; }
    int socket() const { return socket_; }

    // Neither blocks. Returns how many bytes were taken; a dead sender takes none.
    std::size_t write(std::string_view bytes) const;
    // Appends what has arrived. False once the sender has closed its end.
    bool read(Buffer& input) const;
    void end_input() const;

private:
    pid_t pid_ = 0;
    int socket_ = -1;
};

} // namespace outbox::pg
