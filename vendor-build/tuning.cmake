# Makes the build cheaper, with upstream's optimization flags on every file.
# CMake reads it through CMAKE_PROJECT_llama.cpp_INCLUDE.

# Nobody reads the warnings, and finding them takes a seventh of the time.
option(LLAMA_ALL_WARNINGS "Show the compiler's warnings" OFF)
if(NOT LLAMA_ALL_WARNINGS AND NOT LLAMA_FATAL_WARNINGS)
    add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-w>")
endif()

# GCC would collect its garbage from 128 MiB on, though we allow a job 2 GiB.
add_compile_options("$<$<COMPILE_LANG_AND_ID:CXX,GNU>:--param=ggc-min-heapsize=786432>")

# Much of the rest goes into the same headers and templates, again for each file. So small files
# are compiled together. ggml is left alone, and so are the tokenizer and the grammar.
option(LLAMASUP_MERGE "Compile small files together" ON)

# Each pattern names the files of one unit. No two of them may have a private name in common.
function(llamasup_merge target)
    if(NOT TARGET ${target})
        return()
    endif()
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    list(TRANSFORM sources PREPEND "${folder}/" REGEX "^[^/]")
    set(number 0)
    foreach(pattern IN LISTS ARGN)
        math(EXPR number "${number} + 1")
        set(files ${sources})
        list(FILTER files INCLUDE REGEX "/(${pattern})\\.cpp$")
        set_source_files_properties(${files} TARGET_DIRECTORY ${target}
            PROPERTIES UNITY_GROUP merged_${number} SKIP_UNITY_BUILD_INCLUSION OFF)
    endforeach()
endfunction()

function(llamasup_merge_all)
    llamasup_merge(llama
        "models/[a-f][^/]*"
        "models/[g-l][^/]*"
        "models/[m-z][^/]*"
        "llama-(batch|context|cparams|hparams|io|kv-cache[^/]*|memory[^/]*|moe-cache)"
        "llama|llama-(adapter|arch|chat|graph|impl|model|model-loader|model-saver|quant)")
    llamasup_merge(mtmd
        "models/[^/]*"
        "mtmd|mtmd-(audio|graph|image|model|subcontext)"
        "mtmd-helper[^/]*")
    llamasup_merge(llama-common
        "parsers/[^/]*|peg-parser"
        "jinja/[^/]*"
        "chat|chat-(auto-parser-[^/]*|diff-analyzer|peg-parser)|json-schema[^/]*"
        "arg|preset|download|hf-cache"
        "common|console|debug|file-lock|fit|imatrix-loader|log|subproc"
        "llguidance|ngram-[^/]*|reasoning-budget|sampling|speculative|trie|unicode")
    llamasup_merge(server-context
        "server-(chat|common|decision|queue|schema|slot-sched|stream|task)"
        "server-(mcp|realtime|tools)")
    llamasup_merge(llama-server-impl "server|server-(connect|http|models|models-sched)")
endfunction()

if(LLAMASUP_MERGE AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
    cmake_language(DEFER CALL llamasup_merge_all)
endif()
