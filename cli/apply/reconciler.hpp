#pragma once

#include <set>

#include "cli/apply/plan.hpp"
#include "cli/commands.hpp"

namespace outbox::cli {

// Brings one database in line with a plan, inside the connection's open transaction.
class Reconciler {
public:
    Reconciler(Connection& connection, const ApplyOptions& options, Warnings& warnings)
        : connection_(connection), options_(options), warnings_(warnings) {}

    // `is_chosen` says that this is the database of the connection options, where publishers go.
    void run(Plan plan, bool is_chosen);

    // The difference, as lines for a person.
    const std::vector<std::string>& report() const { return report_; }
    int changes() const { return changes_; }

private:
    void require_delivered(const Declaration& stream);
    void require_carried(const Declaration& stream);
    void warn_of_plain_copies(const Declaration& stream);
    void prune(const Plan& plan, bool is_chosen);
    void reconcile(const Declaration& declared);
    bool needs_full_identity(const Object& object, const std::optional<Settings>& stored);
    void add(const Declaration& declared);
    void update(const Declaration& declared, Settings stored);
    void refuse_to_strand_streams(const Declaration& table);
    void record_source(const Declaration& declared);
    void warn_of_other_streams(const Declaration& table, const Plan& plan);
    std::vector<std::string> streams_carrying(const std::string& table);

    void report_object(char sign, const Object& object);
    void report_setting(const std::string& name, const std::string& before, const std::string& after);

    Connection& connection_;
    const ApplyOptions& options_;
    Warnings& warnings_;
    std::set<std::string> succeeded_sources_; // whose streams pass to this one, with their tables
    std::set<Object> created_;
    std::vector<std::string> report_;
    int changes_ = 0;
};

} // namespace outbox::cli
