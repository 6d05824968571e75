# Decides whether the tools for a part of the build are there, and new enough.

# `option` is ON, OFF or AUTO, and an AUTO that cannot be met becomes OFF. An empty `found` is none.
function(sprat_require option part tool needed found)
  if(NOT ${option} OR found VERSION_GREATER_EQUAL needed)
    return()
  endif()
  if(NOT found)
    set(found none)
  endif()
  set(cause "${part} needs ${tool} ${needed} or later, and found ${found}")
  if(NOT ${option} STREQUAL AUTO)
    message(FATAL_ERROR "sprat: ${cause}. Set ${option}=OFF to leave it out.")
  elseif(found STREQUAL none)
    message(STATUS "sprat: ${cause}, so it is left out")
  else()
    message(WARNING "sprat: ${cause}, so it is left out")
  endif()
  set(${option} OFF PARENT_SCOPE)
endfunction()

# What a program prints of its version, or nothing if there is no such program.
function(sprat_version_of out program pattern)
  execute_process(COMMAND ${program} --version OUTPUT_VARIABLE text ERROR_QUIET)
  string(REGEX MATCH "${pattern} ([0-9]+\\.[0-9]+)" _ "${text}")
  set(${out} "${CMAKE_MATCH_1}" PARENT_SCOPE)
endfunction()
