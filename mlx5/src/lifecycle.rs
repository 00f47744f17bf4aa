//! Commands that start and stop a function, and give firmware its memory.

layout! {
    /// ENABLE_HCA.
    enable_hca_in: 0x10 bytes, ifc {
    }
}

layout! {
    /// DISABLE_HCA.
    disable_hca_in: 0x10 bytes, ifc {
    }
}

layout! {
    /// QUERY_ISSI.
    query_issi_in: 0x10 bytes, ifc {
    }
}

layout! {
    /// The interface steps that firmware speaks.
    query_issi_out: 0x70 bytes, ifc {
        CURRENT_ISSI: bits(0x08, 15, 0),
        SUPPORTED_ISSI_DW0: bits(0x6c, 31, 0),
    }
}

layout! {
    /// SET_ISSI.
    set_issi_in: 0x10 bytes, ifc {
        CURRENT_ISSI: bits(0x08, 15, 0),
    }
}

layout! {
    /// QUERY_PAGES.
    query_pages_in: 0x10 bytes, ifc {
    }
}

layout! {
    /// How many pages firmware wants; signed.
    query_pages_out: 0x10 bytes, ifc {
        FUNCTION_ID: bits(0x08, 15, 0),
        NUM_PAGES: bits(0x0c, 31, 0),
    }
}

constants! {
    /// Modifiers of QUERY_PAGES.
    query_pages: u32, linux("MLX5_QUERY_PAGES_IN_OP_MOD_") {
        BOOT_PAGES = 0x1,
        INIT_PAGES = 0x2,
        REGULAR_PAGES = 0x3,
    }
}

layout! {
    /// MANAGE_PAGES.
    manage_pages_in: 0x10 bytes, ifc {
        FUNCTION_ID: bits(0x08, 15, 0),
        INPUT_NUM_ENTRIES: bits(0x0c, 31, 0),
        PAS: list(0x10, 8),
    }
}

layout! {
    /// The pages that firmware gives back.
    manage_pages_out: 0x10 bytes, ifc {
        OUTPUT_NUM_ENTRIES: bits(0x08, 31, 0),
        PAS: list(0x10, 8),
    }
}

constants! {
    /// Modifiers of MANAGE_PAGES.
    manage_pages: u32, linux("MLX5_MANAGE_PAGES_IN_OP_MOD_") {
        ALLOCATION_FAIL = 0x0,
        ALLOCATION_SUCCESS = 0x1,
        HCA_RETURN_PAGES = 0x2,
    }
}

layout! {
    /// INIT_HCA.
    init_hca_in: 0x20 bytes, ifc {
        SW_OWNER_ID: span(0x10, 0x10),
    }
}

layout! {
    /// SET_DRIVER_VERSION.
    set_driver_version_in: 0x50 bytes, ifc {
        DRIVER_VERSION: span(0x10, 0x40),
    }
}

layout! {
    /// TEARDOWN_HCA.
    teardown_hca_in: 0x10 bytes, ifc {
    }
}

layout! {
    /// The output of a command that returns nothing.
    empty_out: 0x10 bytes, ifc("nop_out") {
    }
}
