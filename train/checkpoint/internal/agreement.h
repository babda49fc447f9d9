// Work that may fail on some ranks only, made to have one outcome. Every call is collective over the job.
#pragma once

#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace meshgrad::internal {

// Every rank's bytes, in order of rank.
std::vector<std::string> gather_bytes(std::string_view mine);

template <class Record>
  requires std::is_trivially_copyable_v<Record>
std::vector<Record> gather_records(const std::vector<Record>& mine) {
  std::vector<Record> all;
  for (const std::string& bytes :
       gather_bytes({reinterpret_cast<const char*>(mine.data()), mine.size() * sizeof(Record)})) {
    const std::size_t count = bytes.size() / sizeof(Record);
    all.resize(all.size() + count);
    if (count > 0) std::memcpy(&all[all.size() - count], bytes.data(), bytes.size());
  }
  return all;
}

// Runs `work`, which must not communicate, and returns the message of the lowest rank on which it threw.
std::optional<std::string> first_failure(const std::function<void()>& work);

// The same, thrown as an Error that starts with `context`.
void on_every_rank(const std::string& context, const std::function<void()>& work);
void on_first_rank(const std::string& context, const std::function<void()>& work);

// Throws unless all ranks give the same description of what they are about to write.
void require_same(const std::string& context, std::string_view description);

}  // namespace meshgrad::internal
