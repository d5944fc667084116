# CMake reads this at the start of llama.cpp's project, to build only what peerd's engine loads.

# llama-cpp-python forces this on in the cache, which a plain variable hides.
set(LLAMA_BUILD_COMMON OFF)

# These two only describe the work, and optimising them takes longer than tests would win back.
function(skip_optimising)
    foreach(target llama ggml-vulkan)
        if(TARGET ${target})
            target_compile_options(${target} PRIVATE -O0)
        endif()
    endforeach()
endfunction()

if("$ENV{QUICK_BUILD}")
    cmake_language(DEFER CALL skip_optimising)
endif()
