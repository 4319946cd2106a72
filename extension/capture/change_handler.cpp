#include "extension/capture/change_handler.hpp"

namespace outbox {

const ChangeHandler* ChangeHandler::make(Relation table, const Trigger& trigger) {
    auto* handler = new (palloc(sizeof(ChangeHandler))) ChangeHandler;
    const Capture* capture = Capture::find(table, trigger);
    if (capture == nullptr) {
        handler->recorder_ = ChangeRecorder::for_child(table, trigger);
        return handler->recorder_ ? handler : nullptr;
    }
    handler->run_ = CaptureRun(*capture, table);
    if (capture->is_aggregate())
        handler->recorder_ = ChangeRecorder::for_root(*handler->run_, table);
    else
        handler->wait_ = wait_for(*capture, table);
    return handler;
}

void ChangeHandler::handle(Relation table, ChangedRow change) const {
    if (recorder_)
        recorder_->add_change(change);
    else if (run_)
        run_->add_change(table, change, WaitingEvents::of(run_->capture(), table, wait_));
}

} // namespace outbox
