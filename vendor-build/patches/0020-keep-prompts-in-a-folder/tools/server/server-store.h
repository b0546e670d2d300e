#pragma once

#include "server-slot-sched.h"

#include <atomic>
#include <filesystem>
#include <functional>
#include <map>

// A folder of prompt states, one file each, which outlives the server and may be shared by several.
// Whoever names the folder vouches that all of them have the same weights and options.
// The file "limit" in it bounds the bytes in this folder and its siblings together.
struct server_store {
    // the state of an idle slot or of the prompt cache
    struct source {
        server_prompt * prompt;
        size_t          size;
        std::function<const server_prompt_data *()> data; // nullptr if it cannot be read
    };

    // a file's head; the checkpoints of its prompt have positions, but no data
    struct entry {
        std::filesystem::path path;
        server_prompt         prompt;
        double                t_token = 0; // the seconds that its writer took to evaluate a token
        uint64_t              sum     = 0;
        std::vector<uint64_t> blobs;       // the sizes of the states that follow the head
        size_t                offset  = 0;
        size_t                size    = 0;
    };

    server_store(const std::string & folder, std::atomic<uint64_t> & heartbeat);

    bool    has_mtmd   = false;
    bool    has_window = false;
    int32_t n_swa      = 0; // for get_reuse(), so 0 for a hybrid model with a window
    double  t_token    = 0; // the seconds to evaluate a prompt token, 0 until known

    // whether saving is within its share of the time again
    bool is_due() const { return ggml_time_us() >= t_next; }

    // save the state that would cost the most to lose; returns false if none is left to save
    // unless is_urgent, it waits its turn, so that saving takes at most a fiftieth of the time
    bool save_one(const std::vector<source> & sources, bool is_urgent);

    // whether evaluating these tokens takes longer than copying these bytes
    bool is_worth(int32_t n_tokens, size_t n_bytes) const { return n_tokens * t_token > t_copy(n_bytes); }

    // the saved state that gives the task enough more than the slot's own does, or nullptr
    const entry * find(const server_prompt & in_slot, llama_pos pos_min, const server_task & task, int32_t n_ctx);

    // false if the file is gone or damaged, or if set_state, which gets its two states, fails
    using state_setter = std::function<bool(const uint8_t * main, size_t n_main, const uint8_t * drft, size_t n_drft)>;
    bool load(const entry & saved, server_prompt & prompt, const state_setter & set_state);

private:
    const std::filesystem::path folder;
    std::atomic<uint64_t> &     heartbeat;

    std::map<std::string, entry> index; // by the file's name; a file never changes

    int64_t t_saved = 0; // when the last save ended
    int64_t t_next  = 0;

    // all saves so far, after a made-up first one; it is fast, so that a real one gets measured
    double n_bytes_saved = 128e6;
    double t_saving      = 0.032;

    bool has_warned = false;

    double t_copy(size_t n_bytes) const { return n_bytes * t_saving / n_bytes_saved; }

    bool is_ours() const;
    std::vector<const entry *> entries(const std::string & scope);
    int32_t n_usable(const server_prompt & prompt, llama_pos pos_min, const server_tokens & tokens) const;
    bool make_room(size_t size, std::filesystem::file_time_type t_used, const std::vector<std::filesystem::path> & outdated);
    bool write(const source & state);
};
