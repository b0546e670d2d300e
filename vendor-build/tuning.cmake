# Makes a Release build cheaper. CMake reads it through CMAKE_PROJECT_llama.cpp_INCLUDE.
#
# Most of the compile time goes into optimizing code that runs once: parsing options, loading a
# model, analysing a template. That gets -O1. Whatever runs for each token, each byte of a prompt
# or each pixel keeps upstream's flags, as does all of ggml.

function(llamasup_files target pattern result)
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "(^|/)(${pattern})\\.cpp$")
    list(TRANSFORM sources PREPEND "${folder}/" REGEX "^[^/]")
    set(${result} ${sources} PARENT_SCOPE)
endfunction()

# A file with flags of its own is never merged with others, so the target's are the cheap ones.
function(llamasup_cheap_except target hot)
    if(NOT TARGET ${target})
        return()
    endif()
    target_compile_options(${target} PRIVATE -O1)
    llamasup_files(${target} "${hot}" files)
    set_source_files_properties(${files} TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS -O3)
endfunction()

# Small files spend their time on the same headers, so they are compiled as one.
function(llamasup_merge target group pattern)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
    llamasup_files(${target} "${pattern}" files)
    set_source_files_properties(${files} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
endfunction()

function(llamasup_tune)
    llamasup_cheap_except(llama
        "llama|unicode|llama-(batch|context|grammar|graph|hparams|impl|kv-.*|mem.*|moe-.*|sampler|vocab)")
    llamasup_cheap_except(llama-common
        "json|ngram-.*|peg-parser|reasoning-budget|sampling|speculative|trie|unicode")
    llamasup_cheap_except(server-context "server-(common|context|task)")
    llamasup_cheap_except(llama-server-impl "none")
    llamasup_cheap_except(mtmd "mtmd-(audio|helper|image)")
    llamasup_merge(llama-common parsers "parsers/.*")
    llamasup_merge(llama-common jinja "jinja/.*")
    llamasup_merge(llama-common chat "chat.*|json-schema.*")
    llamasup_merge(llama-common start "arg|common|debug|download|file-lock|fit|hf-cache|preset|subproc")
    llamasup_merge(server-context routes "server-(chat|decision|queue|realtime|schema|slot-sched|stream)")
    llamasup_merge(server-context tools "server-(mcp|tools)")
    llamasup_merge(llama-server-impl program "server.*")
endfunction()

if(CMAKE_BUILD_TYPE STREQUAL "Release" AND CMAKE_VERSION VERSION_GREATER_EQUAL 3.19)
    cmake_language(DEFER CALL llamasup_tune)
endif()
